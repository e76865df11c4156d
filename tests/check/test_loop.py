"""Each fault of a loop is found on its line, and what only looks like it is no finding."""

import pytest

from tests.check.helpers import compared_the_model, faults_of

FAULTY = {
    "clip_before_unscale-by_norm": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here
            scaler.step(optimizer)
            scaler.update()
    """,
    "clip_before_unscale-by_hand": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            for p in model.parameters():
                p.grad.data.clamp_(-1, 1)  # here
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    """,
    "unscale_inside_accumulation-raises": """
        for i in range(4):
            scaler.scale(loss_of()).backward()
            scaler.unscale_(optimizer)  # here
    """,
    "unscale_inside_accumulation-silent": """
        for i in range(8):
            scaler.scale(loss_of()).backward()
            if i % 2 == 0:
                scaler.unscale_(optimizer)  # here
            else:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    """,
    "update_inside_accumulation-raises": """
        for i in range(4):
            scaler.scale(loss_of()).backward()
            if i % 2:
                scaler.step(optimizer)
            scaler.update()  # here
    """,
    "update_inside_accumulation-second_optimiser": """
        scaler = torch.amp.GradScaler(init_scale=16.0, growth_interval=1)
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.01)
        slow = torch.optim.SGD(model[2].parameters(), lr=0.01)
        for i in range(4):
            scaler.scale(loss_of()).backward()
            scaler.step(optimizer)
            optimizer.zero_grad()
            if i % 2:
                scaler.step(slow)
                slow.zero_grad()
            scaler.update()  # here
    """,
    "missing_scaler_update": """
        for _ in range(3):
            scaler.scale(loss_of()).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)  # here
    """,
    "optimizer_step_bypasses_scaler": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            optimizer.step()  # here
    """,
    "optimizer_step_bypasses_scaler-by_hand": """
        for _ in range(2):
            model.zero_grad()
            scaler.scale(1e-3 * loss_of()).backward()
            for p in model.parameters():
                p.data.add_(p.grad, alpha=-0.1)  # here
    """,
    "optimizer_stepped_twice-after": """
        for _ in range(3):
            step(loss_of())
            optimizer.step()  # here
    """,
    "optimizer_stepped_twice-before": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            optimizer.step()  # here
            scaler.step(optimizer)
            scaler.update()
    """,
    "unscaled_backward-raises": """
        loss_of().backward()  # here
        scaler.step(optimizer)
    """,
    "unscaled_backward-second_pass": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            (0.5 * loss_of()).backward()  # here
            scaler.step(optimizer)
            scaler.update()
    """,
    "unscaled_backward-one_term": """
        for _ in range(3):
            optimizer.zero_grad()
            (scaler.scale(loss_of()) + model[0].weight.square().sum()).backward()  # here
            scaler.step(optimizer)
            scaler.update()
    """,
    "loss_scaled_twice": """
        scaler = torch.amp.GradScaler(init_scale=16.0)
        optimizer.zero_grad()
        scaler.scale(scaler.scale(loss_of())).backward()  # here
        scaler.step(optimizer)
    """,
    "no_loss_scaling": """
        for _ in range(3):
            optimizer.zero_grad()
            (1e-7 * loss_of()).backward()  # here
            optimizer.step()
    """,
    "no_loss_scaling-disabled": """
        scaler = torch.cuda.amp.GradScaler(enabled=False)  # here
        for _ in range(3):
            step(1e-7 * loss_of())
    """,
    "no_loss_scaling-later": """
        for i in range(12):
            optimizer.zero_grad()
            (0.1**i * loss_of()).backward()  # here
            optimizer.step()
    """,
    "penalty_on_scaled_gradients": """
        scaler = torch.amp.GradScaler(init_scale=64.0)
        for _ in range(3):
            loss = loss_of()
            scaled, weights = scaler.scale(loss), model.parameters()
            slopes = torch.autograd.grad(scaled, weights, create_graph=True)  # here
            step(loss + 1e-4 * sum(g.square().sum() for g in slopes))
    """,
    "backward_inside_autocast": """
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                hidden = model[1](model[0](x))
                with torch.autocast("cuda", enabled=False):
                    loss = F.mse_loss(model[2](hidden.float() * 1e5) / 1e5, y)
                scaler.scale(loss).backward()  # here
            scaler.step(optimizer)
            scaler.update()
    """,
    "stale_cast_cache": """
        with torch.autocast("cuda"):  # here
            for _ in range(6):
                step(loss_of())
    """,
    "stale_cast_cache-decorator": """
        @torch.cuda.amp.autocast()  # here
        def fit():
            for _ in range(6):
                step(F.mse_loss(model(x), y))
        fit()
    """,
    "scheduler_steps_on_skip": """
        scaler = torch.amp.GradScaler(init_scale=2.0**28)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        for _ in range(20):
            step(loss_of())
            scheduler.step()  # here
    """,
    "scheduler_steps_on_skip-by_hand": """
        scaler = torch.amp.GradScaler(init_scale=2.0**28)
        for i in range(20):
            optimizer.param_groups[0]["lr"] = 0.1 * 0.7**i  # here
            step(loss_of())
    """,
    "scaler_not_restored": """
        optimizer = torch.optim.Adam(model.parameters())
        step(loss_of())
        optimizer.load_state_dict(optimizer.state_dict())  # here
        scaler = torch.amp.GradScaler(init_scale=2.0**26)
        for _ in range(16):
            step(loss_of())
    """,
    "scaler_rebuilt": """
        for epoch in range(3):
            scaler = torch.amp.GradScaler(init_scale=2.0**22)  # here
            for _ in range(8):
                step(loss_of())
    """,
    "forward_outside_autocast": """
        for _ in range(2):
            output = model(x)  # here
            with torch.autocast("cuda"):
                loss = F.mse_loss(output, y)
            step(loss)
    """,
    "forward_outside_autocast-wrong_device": """
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x), y)  # here
            step(loss)
    """,
    "nothing_in_half": """
        model.double()
        for _ in range(2):
            with torch.autocast("cuda"):
                loss = F.mse_loss(model(x.double()), y.double())  # here
            step(loss)
    """,
}

HEALTHY = {
    "threshold_times_the_scale": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05 * scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
    """,
    "gradients_averaged_by_hand": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            for p in model.parameters():
                p.grad /= 64
            scaler.step(optimizer)
            scaler.update()
    """,
    "unscaled_and_stepped_by_hand": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            scaler.unscale_(optimizer)
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            scaler.update()
    """,
    "own_loss_scale": """
        for _ in range(3):
            optimizer.zero_grad()
            (1e-7 * loss_of() * 2**24).backward()
            for p in model.parameters():
                p.grad /= 2**24
            optimizer.step()
    """,
    "multiplied_by_get_scale": """
        step(loss_of())
        for _ in range(3):
            optimizer.zero_grad()
            (loss_of() * scaler.get_scale()).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "attack_then_zero_grad": """
        x.requires_grad_()
        for _ in range(3):
            loss_of().backward()
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(loss_of()).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "terms_scaled_singly_and_fused": """
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            (sum(scaler.scale(loss_of()) for _ in range(12)) / 12).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "second_optimiser_in_fp32": """
        other = nn.Linear(8, 1).cuda()
        plain = torch.optim.SGD(other.parameters(), lr=0.1)
        for _ in range(3):
            step(loss_of())
            plain.zero_grad()
            F.mse_loss(other(x), y).backward()
            plain.step()
    """,
    "gan": """
        generator = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).cuda()
        other = torch.optim.Adam(generator.parameters())
        for _ in range(4):
            with torch.autocast("cuda"):
                fake = generator(torch.randn_like(x))
                loss = F.softplus(model(fake.detach())).mean() + F.softplus(-model(x)).mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            with torch.autocast("cuda"):
                loss = F.softplus(-model(fake)).mean()
            other.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(other)
            scaler.update()
    """,
    "penalty_that_overflows_at_first": """
        scaler = torch.amp.GradScaler(init_scale=2.0**22)
        for _ in range(12):
            loss = loss_of()
            slopes = torch.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
            inverse = 1 / scaler.get_scale()
            step(loss + sum((g * inverse).square().sum() for g in slopes).sqrt())
    """,
    "scale_that_cancels": """
        x.requires_grad_()
        for _ in range(3):
            (slope,) = torch.autograd.grad(scaler.scale(loss_of()), x)
            with torch.autocast("cuda"):
                loss = F.mse_loss(model(x + 0.1 * slope.sign()), y)
            step(loss)
    """,
    "gradients_assigned_by_hand": """
        for _ in range(3):
            weights = list(model.parameters())
            for p, gradient in zip(weights, torch.autograd.grad(scaler.scale(loss_of()), weights)):
                p.grad = gradient
            scaler.step(optimizer)
            scaler.update()
    """,
    "norm_logged_then_averaged": """
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of()).backward()
            for p in model.parameters():
                p.grad.norm()
                p.grad.div_(32)
            scaler.step(optimizer)
            scaler.update()
    """,
    "in_a_thread": """
        import threading
        thread = threading.Thread(target=lambda: [step(loss_of()) for _ in range(4)])
        thread.start()
        thread.join()
    """,
    "open_block_without_a_cache": """
        with torch.autocast("cuda", cache_enabled=False):
            for _ in range(6):
                step(F.mse_loss(model(x), y))
    """,
    "open_block_that_clears_its_cache": """
        with torch.autocast("cuda"):
            for _ in range(6):
                step(loss_of())
                torch.clear_autocast_cache()
    """,
    "closure_in_bf16": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        def closure():
            optimizer.zero_grad()
            loss = loss_of(dtype=torch.bfloat16)
            loss.backward()
            return loss
        for _ in range(3):
            optimizer.step(closure)
    """,
    "scaler_restored": """
        optimizer = torch.optim.Adam(model.parameters())
        step(loss_of())
        saved = scaler.state_dict()
        optimizer.load_state_dict(optimizer.state_dict())
        scaler = torch.amp.GradScaler(init_scale=2.0**26)
        scaler.load_state_dict(saved)
        for _ in range(6):
            step(loss_of())
    """,
}

NOTED = {
    "runs inside autocast": """
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                scaler.scale(loss_of()).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "fell on skipped steps": """
        scaler = torch.amp.GradScaler(init_scale=2.0**20)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
        for _ in range(40):
            step(loss_of())
            scheduler.step()
    """,
    "no working GradScaler": """
        loss_of().backward()
        optimizer.step()
    """,
    "but not the scaler's": """
        step(loss_of())
        torch.save(optimizer.state_dict(), "optimizer.pt")
    """,
    "no enabled autocast block": """
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    """,
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_on_its_line(name):
    assert [x.kind for x in faults_of(FAULTY[name]).findings] == [name.partition("-")[0]]


@pytest.mark.parametrize("name", HEALTHY)
def test_what_only_looks_like_a_fault_is_healthy(name):
    assert compared_the_model(faults_of(HEALTHY[name]))


@pytest.mark.parametrize("words", NOTED)
def test_what_did_no_harm_is_a_note(words):
    assert any(words in note for note in faults_of(NOTED[words]).notes)


def test_the_evidence_of_clipping_is_the_measured_factor():
    (finding,) = faults_of(FAULTY["clip_before_unscale-by_norm"]).findings
    assert f"the optimiser gets {1 / 1024:.3g}" in finding.detail  # a norm of 1, unscaled


def test_the_cure_has_the_scripts_own_names():
    (finding,) = faults_of("""
        class Learner:
            def __init__(self):
                self.amp, self.adam = torch.amp.GradScaler(), torch.optim.Adam(model.parameters())
            def learn(self):
                self.amp.scale(loss_of()).backward()
                nn.utils.clip_grad_value_(model.parameters(), 0.5)  # here
                self.amp.step(self.adam)
                self.amp.update()
                self.adam.zero_grad()
        learner = Learner()
        for _ in range(4):
            learner.learn()
    """).findings
    assert finding.cure.splitlines()[-1] == "self.amp.unscale_(self.adam)"


def test_optimisers_that_take_turns_make_one_step():
    assert faults_of(HEALTHY["gan"]).steps == 4


def test_the_cure_scales_the_whole_expression():
    (finding,) = faults_of(
        "(loss_of() / 2).mean().backward()  # here\nscaler.step(optimizer)"
    ).findings
    assert finding.cure.endswith("\nscaler.scale((loss_of() / 2).mean()).backward()  # here")
