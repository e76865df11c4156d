"""All that a forward and backward pass can change, so that each starts from the same state."""

import copy
import random

import numpy as np
import torch
from torch import Tensor, nn


class Snapshot:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._attributes = [(module, dict(vars(module))) for module in model.modules()]
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        # A module's tables of parameters, buffers and hooks are among these, and so are its caches.
        self._containers = [(x, copy.copy(x)) for x in values if isinstance(x, dict | list | set)]
        tensors = [*model.parameters(), *model.buffers()]
        tensors += [x for x in values if isinstance(x, Tensor)]
        tensors = [x for x in tensors if x.layout == torch.strided]
        self._tensors = [(x, x.data, x.detach().clone()) for x in tensors if not x.is_inference()]
        self._gradients = [(x, x.grad, x.requires_grad) for x in model.parameters()]
        self._python, self._numpy = random.getstate(), np.random.get_state()
        generators = [
            torch.default_generator,
            *(x for x in values if isinstance(x, torch.Generator)),
        ]
        self._generators = [(generator, generator.get_state()) for generator in generators]
        self._device = device
        if device.type != "cpu":
            self._device_draws = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        for container, content in self._containers:
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
        for tensor, memory, values in self._tensors:
            # Through .data, so that a graph which the user has built with them stays valid.
            tensor.data = memory
            if not torch.equal(memory, values):
                memory.copy_(values)
        for parameter, gradient, requires_grad in self._gradients:
            parameter.requires_grad_(requires_grad).grad = gradient
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._generators:
            generator.set_state(state)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._device_draws, self._device)
