import pytest

from ds4serve.bench.synthetic.vocabularies import deepseek_vocabulary, granite_vocabulary
from ds4serve.chat.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def granite():
    return Tokenizer(granite_vocabulary(320))


@pytest.fixture(scope="session")
def deepseek():
    return Tokenizer(deepseek_vocabulary(320))
