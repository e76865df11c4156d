"""Healthy models of public libraries raise no alarm, and leave nothing unchecked."""

import pytest

from tests.check.helpers import check_script, compared_the_model, faults_of

TRAINING = """
import timm, torchvision
network = ({model}).cuda()
optimizer = torch.optim.AdamW(network.parameters(), 1e-4)
x, labels = torch.randn({shape}, device="cuda"), torch.arange(4, device="cuda")
for _ in range(2):
    with torch.autocast("cuda", torch.{dtype}):
        loss = F.cross_entropy(network(x).flatten(1), labels)
    step(loss)
with torch.no_grad(), torch.autocast("cuda", torch.{dtype}):
    network.eval()(x).argmax(1).tolist()
"""
IMAGES, SEQUENCES = "4, 3, 32, 32", "4, 6, 16"
MODELS = {
    "resnet": ("timm.create_model('test_resnet', num_classes=4)", IMAGES),
    "efficientnet": ("timm.create_model('test_efficientnet', drop_path_rate=0.1)", IMAGES),
    "convnext": ("timm.create_model('test_convnext', num_classes=4)", IMAGES),
    "vit": ("timm.create_model('test_vit', img_size=32, depth=2, attn_drop_rate=0.1)", IMAGES),
    "nfnet": ("timm.create_model('test_nfnet', num_classes=4)", IMAGES),
    "swin": ("torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4])", IMAGES),
    "shufflenet": ("torchvision.models.ShuffleNetV2([1] * 3, [8, 16, 32, 64, 64])", IMAGES),
    "transformer": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)",
        SEQUENCES,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_is_healthy(name, dtype):
    model, shape = MODELS[name]
    report = faults_of(TRAINING.format(model=model, shape=shape, dtype=dtype), check_script)
    assert compared_the_model(report)


LANGUAGE = """
import transformers
network = transformers.{model}(transformers.{config}(vocab_size=64, {sizes})).cuda().train()
network.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
tokens = torch.randint(3, 64, (4, 12), device="cuda")
mask = (torch.arange(12) < torch.tensor([[12], [12], [9], [5]])).long().cuda()
for _ in range(2):
    with torch.autocast("cuda", torch.{dtype}):
        loss = network(tokens, attention_mask=mask, labels=tokens).loss
    step(loss)
if network.can_generate():
    network.eval().to(torch.{dtype}).generate(tokens[:2], max_new_tokens=4, do_sample={samples})
"""
SIZES = "hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64"
LANGUAGE_MODELS = {
    "bert": ("BertForMaskedLM", "BertConfig", SIZES),
    "llama": ("LlamaForCausalLM", "LlamaConfig", f"{SIZES}, num_key_value_heads=2"),
    "mixtral": ("MixtralForCausalLM", "MixtralConfig", f"{SIZES}, num_key_value_heads=2"),
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", "n_embd=32, n_layer=2, n_head=4"),
    "t5": (
        "T5ForConditionalGeneration",
        "T5Config",
        "d_model=32, d_kv=8, d_ff=64, num_layers=2, decoder_start_token_id=0",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "samples"), [("float16", True), ("bfloat16", False)])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_healthy_language_model_trains_and_generates(name, dtype, samples):
    pytest.importorskip("transformers")
    model, config, sizes = LANGUAGE_MODELS[name]
    code = LANGUAGE.format(model=model, config=config, sizes=sizes, dtype=dtype, samples=samples)
    assert compared_the_model(faults_of(code, check_script))
