import pytest

from paceline.store.secrets import masked

TEXTS = {
    "https://me:S3CRET@host/a.tar": "https://***@host/a.tar",
    "https://S3CRET@host/a@2x.tar": "https://***@host/a@2x.tar",
    "s3://AKIA:S3/CR+ET@bucket/run": "s3://***@bucket/run",
    "sftp://me:S3@CRET@host:22/run": "sftp://***@host:22/run",
    "redis://:S3CRET@host": "redis://***@host",
    "/home/me/https:/me:S3CRET@host/a": "/home/me/https:/***@host/a",
    "postgresql+psycopg2://me:S3CRET@db/runs": "postgresql+psycopg2://***@db/runs",
    "simplecache::https://me:S3CRET@host/*.tar": "simplecache::https://***@host/*.tar",
    "no file (https://host/a.tar?sv=1&sig=S3%2FCRET).": "no file (https://host/a.tar?***).",
    "https://host/a.tar?S3CRETS3CRET": "https://host/a.tar?***",
    "https://host/a.tar?dl=1&rlkey=S3CRET": "https://host/a.tar?***",
    "https://host/a-??.tar?sig=S3CRET": "https://host/a-??.tar?***",
    '["http://a:S3CRET@h/1?s=x","http://a:S3CRET@h/2"]': '["http://***@h/1?***","http://***@h/2"]',
    "train.py --hf-token S3CRET --lr 1": "train.py --hf-token *** --lr 1",
    "Command ['get', '--token', 'S3CRET'] failed": "Command ['get', '--token', '***'] failed",
    "HF_TOKEN=S3CRET run.api_key=S3CRET": "HF_TOKEN=*** run.api_key=***",
    "Namespace(lr=1, password='S3 CRET')": "Namespace(lr=1, password='***')",
    '{"apiKey": "S3CRET", "lr": 1}': '{"apiKey": "***", "lr": 1}',
    "hub:\n  token: S3CRET\n  name: a": "hub:\n  token: ***\n  name: a",
    "Authorization: Bearer S3CRET": "Authorization: ***",
    f"401 for hf_{'a1' * 17}": "401 for ***",
}
HARMLESS = [
    "s3://bucket/shard-??.tar",
    "s3://bucket/part-?-of-00000008.tar",
    "https://host/a.parquet?download=true",
    "s3://bucket/part-?/label=1/a.parquet",
    "hf://datasets/org/name@main/a.parquet",
    "http://127.0.0.1:8000/a@2x.tar",
    "zip://*.csv::s3://bucket/a@b.zip",
    "abfs://container@account.dfs.core.windows.net/a",
    "https://me:${oc.env:PASSWORD}@host/a",
    "token: ${oc.env:HF_TOKEN}",
    "max_tokens=512 tokenizer=gpt2 --pad-token x eos_token='</s>' token=7 use_auth_token=True",
    "['train.py', '--use-auth-token', '--lr', '0.1']",
    "unexpected token: x; is it? a=b; me@example.org",
    {"max_tokens": 5, "tokenizer": "gpt2", "pad_token": "pad", "sort_key": "n", "token_file": "a"},
    {"author": "me", "key": "text", "token": None, "loss_per_token": 0.123456789012, "pwd": ""},
    ["train.py", "--use-auth-token", "--lr", "0.1", "token", "word"],
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_secret_in_text_is_masked_once_and_for_all(text):
    assert masked(text) == masked(TEXTS[text]) == TEXTS[text]


@pytest.mark.parametrize("value", HARMLESS, ids=str)
def test_what_only_resembles_a_secret_is_left(value):
    assert masked(value) == value


def test_nested_data_keeps_its_shape():
    given = {
        "db": {"password": 1234, "urls": ("ftp://a:b@c",)},
        "credentials": {"id": "a", "more": ["b"]},
        "AWS_SECRET_ACCESS_KEY": "a",
        "http://a:b@c": 1,
        "command": ["--password", "a b", "+hub.token=a b", "--secret=a"],
    }
    assert masked(given) == {
        "db": {"password": "***", "urls": ("ftp://***@c",)},
        "credentials": {"id": "***", "more": ["***"]},
        "AWS_SECRET_ACCESS_KEY": "***",
        "http://***@c": 1,
        "command": ["--password", "***", "+hub.token=***", "--secret=***"],
    }
    assert given["db"]["password"] == 1234


def test_an_error_may_quote_only_a_part_of_its_url():
    url = "https://me:S3%21CRET@host/a?v=1&sig=SIGNED"
    text = "1 login as me with S3!CRET failed for /a?v=1&sig=SIGNED: bad signature SIGNED"
    assert masked(text, url=url) == "1 login as me with *** failed for /a?***: bad signature ***"
