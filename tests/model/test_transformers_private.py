"""What Etude relies on inside transformers. A failure here names the part that changed."""

import torch

from etude.chat.tokenizer import _runs_natively
from etude.model import transformers_private
from etude.model.language_model import LanguageModel
from tests.private_names import SOURCE, modules_reaching_into
from tests.tiny import make_tokenizer, save_model, stock


def test_one_module_reaches_into_transformers():
    assert modules_reaching_into("transformers") == set()
    for private in ("._attn_implementation", ".rope_type", '["forward"]'):
        users = [path.name for path in SOURCE.rglob("*.py") if private in path.read_text()]
        assert users == ["transformers_private.py"]


def test_a_plain_tokenizer_is_known_by_its_private_methods():
    assert _runs_natively(make_tokenizer()), "transformers has moved _encode_plus or _decode"


def test_config_attn_implementation(tiny):
    net = stock(tiny())
    net.set_attn_implementation("sdpa")
    assert transformers_private.attention_implementation(net.config) == "sdpa"


def test_rope_type_decides_whether_frequencies_change(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = save_model(tmp_path, rope_parameters=rope, max_position_embeddings=8)
    changed = []
    for freezes in (False, True):
        net = stock(folder)
        if freezes:
            transformers_private.freeze_rope(net)
        before = net.model.rotary_emb.inv_freq.clone()
        net(torch.zeros(1, 20, dtype=torch.int64))
        changed.append(not torch.equal(net.model.rotary_emb.inv_freq, before))
    assert changed == [True, False]


def test_a_decoder_layers_forward_can_be_replaced_twice_and_put_back(tiny):
    net, calls = stock(tiny()), []
    layer = LanguageModel(net).layers[0]

    def replace(name):
        def forward(*args, inner=layer.forward, **kwargs):
            calls.append(name)
            return inner(*args, **kwargs)

        return transformers_private.replace_forward(layer, forward)

    for undo in reversed([replace("compiled"), replace("checkpointed")]):
        net(torch.tensor([[1, 2]]))
        undo()
    assert calls == ["checkpointed", "compiled", "compiled"] and "forward" not in vars(layer)
