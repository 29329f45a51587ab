import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import etude
from etude.core.engines import Branch
from etude.model.source import Source
from tests.tiny import load, plain_scores, save_model, stock


def peft_adapter(base, folder, **settings):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=12,
        target_modules=["q_proj", "up_proj"],
        init_lora_weights=False,
        **settings,
    )
    model = peft.get_peft_model(stock(base), config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("settings", [{"lora_rank": 4}, {"lora_rank": 0}, {"frozen": True}])
def test_an_adapter_that_peft_wrote_is_trained_on_merged_or_played(tiny, tmp_path, settings):
    expected = plain_scores(peft_adapter(tiny(), tmp_path), [1, 2, 3, 4], [1, 2, 3])[0]
    found = load(tmp_path, **settings)([Branch([1, 2, 3, 4], [1, 2, 3])], 1.0)[0]
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)


def test_an_adapter_that_would_be_misread_is_refused(tiny, tmp_path):
    peft_adapter(tiny(), tmp_path / "rs", use_rslora=True)
    with pytest.raises(etude.InputError, match="use_rslora"):
        load(tmp_path / "rs")
    peft_adapter(tiny(), tmp_path / "plain")
    with pytest.raises(etude.InputError, match="adapter of rank 4"):
        load(tmp_path / "plain", lora_rank=8)


def test_a_misspelt_lora_target_is_refused(tiny):
    with pytest.raises(etude.InputError, match="Did you mean 'q_proj'"):
        load(tiny(), lora_rank=2, lora_targets=["qproj"])


def test_a_model_with_missing_weights_is_refused(tmp_path):
    save_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights = {name: value.clone() for name, value in weights.items() if "1.mlp" not in name}
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(etude.InputError, match="lacks 3 weights"):
        load(tmp_path)


def test_names_that_are_not_models(tmp_path):
    with pytest.raises(etude.InputError, match="no model folder or run"):
        Source.find(str(tmp_path / "absent"))
    with pytest.raises(etude.InputError, match="is not a model or a run"):
        Source.find(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nonsense"}))
    with pytest.raises(etude.InputError, match="Could not load the model"):
        load(tmp_path)
