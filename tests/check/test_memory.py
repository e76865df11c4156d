"""The answers to "why is it no faster" and "why does it need more memory"."""

from tests.check.helpers import check_script, faults_of, write

MIB = 2**20
WIDE = """
network = nn.Sequential(nn.Linear(512, 512, bias=False), nn.LayerNorm(512, bias=False)).cuda()
batch = torch.randn(4, 512, device="cuda")
"""


def notes_of(code):
    return " ".join(faults_of(code, check_script).notes)


def test_cudas_counters_follow_the_tensors_on_the_device():
    path, _ = write("""
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        on_host = torch.zeros(1024, 1024)
        a = torch.zeros(512, 512, device="cuda")
        b = (a + 1).half()
        del a
        now = torch.cuda.memory_allocated() - start
        peak = torch.cuda.max_memory_allocated() - start
    """)
    variables = check_script(path)[1]
    assert (variables["now"], variables["peak"]) == (0.5 * MIB, 2.5 * MIB)


def test_the_live_bytes_are_given_by_owner():
    path, _ = write(
        """
        import torch
        network = torch.nn.Sequential(*(torch.nn.Linear(512, 512, False) for _ in range(2))).cuda()
        optimizer = torch.optim.Adam(network.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = network(torch.ones(1024, 512, device="cuda")).sum()
            loss.backward()
            optimizer.step()
        """,
        prelude="",
    )
    memory = {name: round(x / MIB, 1) for name, x in check_script(path)[0].memory.items()}
    # Backward needs each layer's input in half, and the half weights of the second.
    assert memory.pop("activations and data") >= 2
    assert memory == {
        "weights": 2,
        "optimiser state": 4,
        "gradients": 2,
        "half copies of weights": 0.5,
    }


def test_a_model_that_is_left_alive_is_named_and_one_that_is_deleted_is_freed():
    code = """
        def train():
            network = nn.Linear(512, 512, bias=False).cuda()
            adam = torch.optim.Adam(network.parameters())
            torch.cuda.reset_peak_memory_stats()
            for _ in range(3):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = network(torch.ones(2, 512, device="cuda")).sum()
                loss.backward()
                adam.step()
            return network, adam, torch.cuda.max_memory_allocated()
        old, old_adam, first = train()
        {}
        new, new_adam, second = train()
    """
    kept, variables = check_script(write(code.format(""))[0])
    assert "`old` is still alive" in " ".join(kept.notes)
    assert variables["second"] - variables["first"] >= 4 * MIB
    freed, variables = check_script(write(code.format("del old, old_adam"))[0])
    assert "still alive" not in " ".join(freed.notes)
    assert variables["second"] - variables["first"] < MIB


def test_weights_that_are_cast_for_each_call_are_noted_unless_one_block_spans_the_calls():
    each = "for _ in range(4):\n    with torch.no_grad(), torch.autocast('cuda'): network(batch)"
    once = "with torch.no_grad(), torch.autocast('cuda'):\n    for _ in range(4): network(batch)"
    without_optimiser = "import torch\nfrom torch import nn" + WIDE
    notes = [" ".join(faults_of(x, check_script, without_optimiser).notes) for x in (each, once)]
    assert "casts 1 fp32 weights that never change (0.5 MiB" in notes[0] and not notes[1]


def test_autocast_around_a_half_model_is_noted():
    code = (
        WIDE + "network.half().requires_grad_(False)\nwith torch.autocast('cuda'): network(batch)"
    )
    assert "network is half already" in notes_of(code)


def test_float8_is_counted_as_what_it_is():
    report = faults_of(
        """
        class Float8Linear(nn.Linear):
            def forward(self, x):
                x, weight = (v.to(torch.float8_e4m3fn).bfloat16() for v in (x, self.weight))
                return x @ weight.T
        network = nn.Sequential(nn.Linear(8, 8), Float8Linear(8, 24)).cuda()
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            network(x)
        """,
        check_script,
    )
    assert report.half_flops_share == 0.25 and "float8 in 75%" in report.dtypes["matmuls"]
