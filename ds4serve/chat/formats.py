"""Which chat format a model speaks."""

from ds4serve.chat.conversation import Renderer
from ds4serve.chat.deepseek4 import DeepSeek4Renderer
from ds4serve.chat.template import TemplateRenderer
from ds4serve.chat.tokenizer import Tokenizer


def renderer_for(architecture: str, tokenizer: Tokenizer) -> Renderer:
    """The built-in format of an architecture that has one, else the file's template."""
    if architecture == "deepseek4" and DeepSeek4Renderer.fits(tokenizer):
        return DeepSeek4Renderer(tokenizer)
    return TemplateRenderer(tokenizer)
