"""The fields of Tinker's binary messages that are used here. A map is a list of its entries."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

MEDIA_TYPE = "application/x-protobuf"
FLOAT32, INT64, INT32 = 1, 2, 3
FIELDS = {
    "Unread": "",
    "Text": "1 bytes tokens",
    "Chunk": "1 Text encoded_text",
    "Sparse": "1 bytes values, 2 bytes crow_indices, 3 bytes col_indices",
    "Tensor": "1 bytes dense, 2 Sparse sparse_csr, 3 int32 dtype, 4 int64[] shape",
    "NamedTensor": "1 string key, 2 Tensor value",
    "Datum": "1 Chunk[] model_input, 2 NamedTensor[] loss_fn_inputs",
    "NamedNumber": "1 string key, 2 double value",
    "Setting": "1 double number, 2 string text",
    "NamedSetting": "1 string key, 2 Setting value",
    "Heading": "1 string model_id, 2 int32 seq_id, 6 bool forward_only",
    "ForwardBackwardRequest": "3 Datum[] data, 4 string loss_fn, 5 NamedNumber[] loss_fn_config, "
    "6 bool forward_only, 7 NamedSetting[] loss_fn_config_v2, 8 Unread[] head_losses",
    "Batched": "1 bytes data, 2 bytes offsets, 3 int32 dtype, 4 int64[] trailing_shape",
    "NamedBatched": "1 string key, 2 Batched value",
    "Record": "2 NamedBatched[] fields, 3 int64 num_datums",
    "ForwardBackwardOutput": "1 string loss_fn_output_type, 2 Record[] loss_fn_outputs, "
    "3 NamedNumber[] metrics",
    "Top": "1 bytes token_ids, 2 bytes logprobs, 3 uint32 k, 4 uint32 length",
    "Sequence": "1 int32 stop_reason, 2 bytes tokens, 3 bytes logprobs, "
    "4 Top topk_sampled_logprobs",
    "SampleResponse": "1 Sequence[] sequences, 2 bytes prompt_logprobs, "
    "3 Top topk_prompt_logprobs, 5 Tensor target_prompt_logprobs",
}


def _classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="tinker.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for message, fields in FIELDS.items():
        own = file.message_type.add(name=message)
        for number, kind, name in map(str.split, filter(None, fields.split(","))):
            label = kinds.LABEL_REPEATED if kind.endswith("[]") else kinds.LABEL_OPTIONAL
            field = own.field.add(name=name, number=int(number), label=label)
            if (kind := kind.removesuffix("[]")) in FIELDS:
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Heading, ForwardBackwardRequest, ForwardBackwardOutput, SampleResponse = _classes(
    "Heading", "ForwardBackwardRequest", "ForwardBackwardOutput", "SampleResponse"
)
