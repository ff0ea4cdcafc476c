import datasets
import huggingface_hub
import pytest
import transformers

from tests.hub.mock import Hub, serving


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty hub and empty caches, for this process and those that it starts."""
    hub, home, constants = Hub(), tmp_path / "huggingface", huggingface_hub.constants
    with serving(hub) as endpoint:
        for name in "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for owner, name, value in [  # the libraries have read their variables already
            (constants, "ENDPOINT", endpoint),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", template),
            (constants, "HF_HUB_CACHE", str(home / "hub")),
            (constants, "HF_TOKEN_PATH", str(home / "token")),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_HUB_DISABLE_TELEMETRY", True),
            (huggingface_hub.hf_api.api, "endpoint", endpoint),
            (transformers.utils.hub, "_hf_api", None),
            (datasets.config, "HF_ENDPOINT", endpoint),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "USE_PARQUET_EXPORT", False),  # it asks a host of its own
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # and so does this
            (datasets.config, "HF_DATASETS_CACHE", home / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", home / "datasets" / "downloads"),
        ]:
            monkeypatch.setattr(owner, name, value)
        huggingface_hub.close_session()  # its client holds the proxy settings
        yield hub
    huggingface_hub.close_session()


@pytest.fixture
def go_offline(monkeypatch):
    def switch():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    return switch
