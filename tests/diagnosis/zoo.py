"""Models that others wrote, at random initialisation, each with a loss on a fixed batch."""

import functools

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import torchvision


def classifier(build, side=64, batch=4):
    images, labels = torch.randn(batch, 3, side, side), torch.arange(batch)
    return build(num_classes=10), lambda model: F.cross_entropy(model(images), labels)


def segmenter(name, **options):
    images, labels = torch.randn(2, 3, 64, 64), torch.randint(3, (2, 64, 64))
    model = getattr(smp, name)(encoder_weights=None, classes=3, **options)
    return model, lambda model: F.cross_entropy(model(images), labels)


def detector(name, **options):
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **options)
    images = list(torch.rand(2, 3, 128, 128))
    boxes = torch.tensor([[10.0, 20, 70, 90], [50, 40, 120, 110]])
    target = {
        "boxes": boxes,
        "labels": torch.tensor([1, 2]),
        "masks": torch.ones(2, 128, 128).byte(),
    }
    return model, lambda model: model(images, [target, target])


def from_torchvision(name, **options):
    return functools.partial(
        classifier, functools.partial(torchvision.models.get_model, name), **options
    )


def from_timm(name, **options):
    return functools.partial(classifier, functools.partial(timm.create_model, name, **options))


SMALL = {"min_size": 128, "max_size": 128}
FEW_REGIONS = {"box_batch_size_per_image": 16, "rpn_pre_nms_top_n_train": 200, **SMALL}
ZOO = {
    **{
        name: from_torchvision(name)
        for name in (
            *("resnet18", "resnet50", "mobilenet_v3_small", "efficientnet_b0", "densenet121"),
            *("convnext_tiny", "swin_t", "shufflenet_v2_x0_5", "squeezenet1_1"),
        )
    },
    "vit_tiny": from_timm("vit_tiny_patch16_224", img_size=64),
    "mobilevit_xxs": from_timm("mobilevit_xxs"),
    "regnety_002": from_timm("regnety_002"),
    "unet": functools.partial(segmenter, "Unet", encoder_name="resnet18"),
    "deeplabv3plus": functools.partial(segmenter, "DeepLabV3Plus", encoder_name="resnet18"),
    "segformer": functools.partial(segmenter, "Segformer", encoder_name="mit_b0"),
    "faster_rcnn": functools.partial(detector, "fasterrcnn_mobilenet_v3_large_fpn", **FEW_REGIONS),
    "mask_rcnn": functools.partial(detector, "maskrcnn_resnet50_fpn", **FEW_REGIONS),
    "fcos": functools.partial(detector, "fcos_resnet50_fpn", **SMALL),
}
