"""Real, healthy models raise no alarm in half. These tests download their weights."""

import pytest

from tests.check.helpers import check_script, write

PRELUDE = """
import sys, numpy, torch
torch.manual_seed(0)
dtype = getattr(torch, sys.argv[1])
"""
GENERATE = """
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
model = transformers.AutoModelForCausalLM.from_pretrained({name!r}, dtype=dtype).cuda()
inputs = tokenizer("The ferry left the harbour shortly after", return_tensors="pt").to("cuda")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=6, do_sample={samples})[0]))
"""
WHISPER = """
import transformers
processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
seconds = numpy.arange(32000) / 16000
chirp = 0.1 * numpy.sin(2 * numpy.pi * (200 + 150 * seconds) * seconds)
features = processor(chirp, sampling_rate=16000, return_tensors="pt").input_features
model, features = model.to("cuda", dtype), features.to("cuda", dtype)
tokens = model.generate(features, max_new_tokens=4, language="en")
print(processor.batch_decode(tokens))
"""
# Its weights are random.
PIPELINE = """
import diffusers
transformer = diffusers.DiTTransformer2DModel(2, 16, out_channels=8, num_layers=2, sample_size=8)
pipeline = diffusers.DiTPipeline(transformer, diffusers.AutoencoderKL(), diffusers.DDIMScheduler())
print(pipeline.to("cuda", dtype)([1], num_inference_steps=4).images[0].size)
"""
TIMM = """
import timm, skimage.data, PIL.Image
model = timm.create_model({name!r}, pretrained=True).to("cuda", dtype).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image = prepare(PIL.Image.fromarray(skimage.data.astronaut()))
with torch.no_grad():
    print(model(image[None].to("cuda", dtype)).softmax(-1).topk(3).values.tolist())
"""
SCRIPTS = {
    "distilgpt2": GENERATE.format(name="distilbert/distilgpt2", samples=True),
    "smollm2": GENERATE.format(name="HuggingFaceTB/SmolLM2-135M-Instruct", samples=False),
    "whisper": WHISPER,
    "diffusers": PIPELINE,
    "resnet18": TIMM.format(name="resnet18.a1_in1k"),
    "resnet50": TIMM.format(name="resnet50.a1_in1k"),
    "mobilenetv3": TIMM.format(name="mobilenetv3_small_100.lamb_in1k"),
}


@pytest.mark.learning
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_pretrained_model_is_healthy(name, dtype):
    pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    report, _ = check_script(write(SCRIPTS[name], prelude=PRELUDE)[0], dtype)
    print(report)
    assert report.healthy and report.half_flops_share > 0.9, report
    if (name, dtype) == ("distilgpt2", "bfloat16"):  # its logits are near -100, in steps of 0.5
        assert any("off fp32's" in x for x in report.notes), report
