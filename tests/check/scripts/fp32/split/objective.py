from torch.nn.functional import mse_loss


def accumulate(body, head, x):
    loss = 0
    for part in x.chunk(2):
        loss = loss + mse_loss(head(body(part).relu()), part[:, :1])
    loss.backward()
    return loss.item()
