"""From a checkpoint, or an adapter's folder, to a folder that other tools load."""

import shutil
from pathlib import Path

import torch
from transformers.utils import GENERATION_CONFIG_NAME

from etude.chat.template import ChatTemplate
from etude.core.errors import InputError
from etude.model import lora, qlora, score_head, serving, weights
from etude.model.config import ModelConfig
from etude.model.source import TRAINING_FILES, Source, point_at_base
from etude.rollout.config import RolloutConfig
from etude.runs.folder import RunFolder
from etude.runs.recipes import read_table, validate
from etude.system.files import filling
from etude.training.config import Recipe


def export(checkpoint: Path, dest: Path, adapter: bool) -> Path:
    source = Source(str(checkpoint.resolve()))
    if adapter and not source.adapter:
        raise InputError("This run trained every weight, so it has no adapter. Drop --adapter.")
    with filling(dest) as folder:
        if source.adapter and not adapter:
            _write_merged(source, source.adapter, folder)
        else:
            ignore = shutil.ignore_patterns(*TRAINING_FILES)
            shutil.copytree(checkpoint, folder, ignore=ignore, dirs_exist_ok=True)
        if adapter:
            point_at_base(folder, source.base)
        if not hasattr(weights.load_generation_config(source), serving.MARK):
            _write_serving_files(source, folder)
    return dest


def _write_merged(source: Source, adapter: Path, folder: Path) -> None:
    frozen, meta_net = ModelConfig(frozen=True), weights.load_meta_model(source).net
    if qlora.base_format(source, frozen, meta_net):
        net = weights.load_base(source, frozen, torch.device("cpu"), torch.float32)
        lora.Adapter.read(adapter).attach_to(net)
        qlora.save_merged(net, meta_net, folder)
    else:
        weights.save_merged(source, folder)
    if (score := score_head.read(source, meta_net.config)) is not None:
        score_head.add_to_model(folder, score, weights.load_tokenizer(source).pad_token_id)
    if (adapter / GENERATION_CONFIG_NAME).exists():
        shutil.copyfile(adapter / GENERATION_CONFIG_NAME, folder / GENERATION_CONFIG_NAME)
    serving.write_files(weights.read_processor_files(source), folder)
    if isinstance(jinja := weights.load_tokenizer(source).chat_template, str):
        serving.set_template(jinja, folder)


def _write_serving_files(source: Source, folder: Path) -> None:
    """For weights that were saved without them, such as an adapter from the Tinker API."""
    config, rollout = ModelConfig(), RolloutConfig()
    if source.run:
        recipe = validate(read_table(RunFolder(source.run).recipe_file), Recipe)
        config, rollout = recipe.models[Path(source.name).name], recipe.rollout
    tokenizer, published = weights.load_tokenizer(source), weights.load_generation_config(source)
    template = ChatTemplate(tokenizer, (), config.chat_template_kwargs)
    generation = serving.generation_config(
        published, template.stop_ids, rollout.stop, rollout.temperature
    )
    verbatim = weights.read_processor_files(source)
    serving.ServingFiles(tokenizer, generation, verbatim).write(folder, template.jinja)
