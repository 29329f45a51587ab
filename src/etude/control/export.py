"""A policy as one ONNX file, with its normaliser, masks and bounds inside."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from etude.control.env import MASK
from etude.control.observations import WHOLE
from etude.control.policy import Policy
from etude.control.spaces import leaves
from etude.core.errors import InputError, describe
from etude.system import files
from etude.system.user_code import need


class _GreedyPolicy(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, rows: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        policy = self.policy
        actions = policy.distribution.mode(policy.actor(policy.actor_scale(rows)), mask)
        return policy.decoder.flat(*actions)


def export(policy: Policy, dest: Path) -> Path:
    need("onnxscript", "onnx")
    if dest.exists():
        raise InputError(f"{dest} exists. Name a new file.")
    examples = {WHOLE: torch.zeros(2, policy.inputs.sizes[0], device=policy.device)}
    if policy.inputs.mask:
        examples[MASK] = torch.ones(2, policy.inputs.mask, dtype=torch.bool, device=policy.device)
    batch = torch.export.Dim("batch")
    onnx_log = logging.getLogger("torch.onnx")
    level = onnx_log.level
    try:
        onnx_log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _GreedyPolicy(policy).eval(),
                tuple(examples.values()),
                input_names=list(examples),
                output_names=[name for name, _ in leaves(policy.decoder.layout)],
                dynamic_shapes=[{0: batch}] * len(examples),
                opset_version=18,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error).splitlines()[0]
        raise InputError(f"torch cannot write this actor as ONNX: {cause}") from error
    finally:
        onnx_log.setLevel(level)
    assert program
    program.model.metadata_props["etude"] = json.dumps(policy.about())
    with files.atomic_write(dest) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
    return dest
