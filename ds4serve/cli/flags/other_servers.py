"""The flags of ds4-server, llama-server and `vllm serve`. ds4's work if they can, and the rest get advice.

`make docs` copies the advice into docs/migrating.md.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

ALIASES = {"ctx": ["-c"], "threads": ["-t"], "max_reply_tokens": ["-n", "--tokens"], "draft": ["--mtp"]}  # by setting

_DS4_SPELLINGS = {
    "--backend": ["--device"],
    "--cpu": ["--device", "cpu"],
    "--cuda": ["--device", "cuda"],
    "--ssd-streaming-cold": ["--hot-list", "none"],
}
_LEFT_TO_THE_SERVER = {("-c", "0"), ("-t", "-1"), ("-n", "-1")}  # llama.cpp's defaults

_NO_SPLIT = "a model isn't split over cards; --replicas N runs a copy on each"
_DRAFTS = "drafting is on by default and needs no tuning; --draft FILE adds an MTP block or DSpark"
_AUTOMATIC = "not needed, as it is automatic"
_NO_MEANING = "it has no meaning here, so leave it out"

# For each server: its flags, in which * is any ending, and what to do in their place.
ADVICE = {
    "llama.cpp": {
        "-hf -hfr --hf-repo -hff --hf-file -mu --model-url": "give owner/name:TYPE or a hub address as MODEL",
        "-hft --hf-token": "set HF_TOKEN",
        "--offline": "set HF_HUB_OFFLINE=1",
        "-cl --cache-list": "run `ds4serve list`",
        "--ctx-size": "use --ctx, which is for each sequence",
        "-np --parallel": "use --batched-session",
        "-b --batch-size -ub --ubatch-size": "use --prefill-chunk",
        "-tb --threads-batch": "use --threads",
        "-ngl --gpu-layers --n-gpu-layers": "not needed, as every layer runs on the GPU; --device cpu uses none",
        "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor --moe-cache-mib": (
            "not needed, as experts that don't fit in VRAM stay in RAM; --expert-cache limits their VRAM"
        ),
        "-fit --fit -fitt --fit-target": "the plan always fits; --cache-reserve leaves VRAM free",
        "-sm --split-mode -ts --tensor-split --rpc": _NO_SPLIT,
        "-mg --main-gpu -dev": "use --device, and choose cards with CUDA_VISIBLE_DEVICES",
        "-ctk -ctv --cache-type-*": "KV has one type; --kv-cache sets its size",
        "--mmap --no-mmap --mlock -lm --load-mode": "not needed; --host-cache limits the RAM for experts",
        "-cram --cache-ram --slot-save-path": "use --kv-disk-dir",
        "--no-cache-prompt": "use --no-prefix-cache",
        "-a --alias": "use --served-model-name",
        "--cors-origins": "use --cors",
        "--log-disable": "use --no-request-log",
        "-md --model-draft -hfd --draft-* --spec-*": _DRAFTS,
        "--rope-* --yarn-* --override-kv": "the model's file decides this",
        "--temp": "use --temperature",
        "--repeat-penalty": "use --repetition-penalty",
        "--predict --n-predict": "use --max-reply-tokens",
        "-rea --reasoning": "use --thinking",
        "--chat-template": "use --chat-template-file",
        "-s --seed -j --json-schema --grammar* --reasoning-budget --chat-template-kwargs": "send it in each request",
        "--ssl-*": "put a TLS proxy in front",
        "-mm --mmproj* --lora* --embedding* --rerank*": "there are no images, adapters or embeddings",
        "-fa --flash-attn --jinja -cb --cont-batching -kvu --kv-unified --metrics --reasoning-format": _AUTOMATIC,
        "--cache-reuse --no-context-shift --no-warmup --no-webui --numa --swa-full -v --verbose": _NO_MEANING,
    },
    "vLLM": {
        "--max-model-len": "use --ctx",
        "--max-num-seqs": "use --batched-session",
        "--max-num-batched-tokens": "use --prefill-chunk",
        "--gpu-memory-utilization": "use --cache-reserve SIZE to leave VRAM free, or --gpus-per-replica 0.5 to share",
        "--kv-cache-memory-bytes --kv-cache-dtype --block-size": "KV has one layout; --kv-cache sets its size",
        "--cpu-offload-gb": "not needed; --host-cache limits the RAM for experts",
        "--swap-space --kv-offloading-*": "use --kv-disk-dir",
        "-dp --data-parallel-size": "use --replicas",
        "-tp --tensor-parallel-size -pp --pipeline-parallel-size --enable-expert-parallel": _NO_SPLIT,
        "--enforce-eager": "use --no-graph",
        "--no-enable-prefix-caching": "use --no-prefix-cache",
        "--allowed-origins": "use --cors",
        "--disable-log-requests --disable-uvicorn-access-log": "use --no-request-log",
        "--generation-config --override-generation-config": "use --temperature, --top-p and the like",
        "--revision": "write MODEL as owner/name@REVISION",
        "--download-dir": "set XDG_CACHE_HOME",
        "-q --quantization --dtype --load-format --tokenizer*": "the GGUF file decides this, as in owner/name:TYPE",
        "--speculative-config": _DRAFTS,
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice --*-parser": _AUTOMATIC,
        "--trust-remote-code": _NO_MEANING,
    },
    "ds4": {
        "--metal --rocm": "there is no such back end; --device is cuda or cpu",
        "--gpu-vram": "use --cache-reserve SIZE to leave VRAM free",
        "--gpu-devices": "choose cards with CUDA_VISIBLE_DEVICES",
        "--cuda-tensor-parallel --tensor-parallel* --role --layers --listen --coordinator --dist-*": _NO_SPLIT,
        "--ssd-streaming-preload-experts": "not needed, as --hot-list preloads the experts that were in use",
        "--trace": "the request log goes to stderr, and holds no text",
        "--mtp-* --dspark*": _DRAFTS,
        "--vision --dir-steering-*": "there are no images or steering",
        "--kv-cache-*-tokens --kv-cache-reject-different-quant --mixed-prefill-quantum --warm-weights": _AUTOMATIC,
        "--chdir --quality --power --ssd-streaming-full-layers --tool-memory-max-ids": _NO_MEANING,
        "--disable-exact-dsml-tool-replay --simulate-used-memory": _NO_MEANING,
    },
}


def advice_on(flag: str) -> str | None:
    for rows in ADVICE.values():
        for patterns, advice in rows.items():
            if any(fnmatchcase(flag, pattern) for pattern in patterns.split()):
                return advice
    return None


def from_ds4(words: Sequence[str]) -> list[str]:
    """The same command line in our spelling."""
    ours: list[str] = []
    for word in words:
        previous = ours[-1] if ours else ""
        if previous == "--ssd-streaming-cache-experts" and re.fullmatch(r"[\d.]+ *Gi?B?", word, re.IGNORECASE):
            ours[-1:] = ["--expert-cache", word.rstrip("GgiIBb ") + "GiB"]  # ds4's GB is binary
        elif (previous, word) in _LEFT_TO_THE_SERVER:
            ours.append("auto")
        else:
            ours += _DS4_SPELLINGS.get(word, [word])
    return ours
