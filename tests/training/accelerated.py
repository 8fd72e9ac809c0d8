"""Run on two ranks. Stops a loop at the end of an epoch and inside one, and compares it with a whole one."""

import accelerate
import torch

import bundle


def run(folder, last, **options):
    accelerate.utils.set_seed(0)
    accelerator = accelerate.Accelerator(
        cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options)
    )
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
    with bundle.CheckpointManager(folder) as manager:
        found = manager.restore(into=(state := {"accelerator": accelerator}))
        step = found.step if found else 0
        while step < last:
            for batch in loader:
                accelerator.backward(model(batch).square().mean())
                optimizer.step(), optimizer.zero_grad()
                if (step := step + 1) == last:
                    manager.save(step, state)
                    break
    accelerate.state.GradientState._reset_state()
    return model.state_dict()


stateful = {"use_stateful_dataloader": True}
for name, options, stops in (
    ("plain", {}, (4, 8)),
    ("stateful", stateful, (4, 6, 8)),
    ("dispatched", stateful | {"dispatch_batches": True}, (4, 6, 8)),
):
    for stop in stops:
        run(name, stop, **options)
    torch.testing.assert_close(run(name, 12, **options), run(f"{name}-whole", 12, **options), atol=0, rtol=0)
