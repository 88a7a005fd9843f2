"""What `attach` returns."""

from shoestring.torch._attached.run import Run
from shoestring.torch._sync.stats import Stats


class Attachment:
    """shoestring's part in a host's training. Get it from `attach`; do not make one.

    Examples:
        >>> import accelerate, shoestring.accelerate, torch
        >>> accelerator, model = accelerate.Accelerator(), torch.nn.Linear(400, 400)
        >>> model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        >>> attachment = shoestring.accelerate.attach(accelerator, model, optimizer, ratio=300)
        >>> attachment.finish()
        >>> attachment.stats().bytes_sent
        0
    """

    def __init__(self, run: Run | None) -> None:
        self._run = run

    def finish(self) -> None:
        """Gives every rank the same model, as `Sync.finish` does. Call it on every rank.

        It happens by itself before the host saves or evaluates. Call it before you use the model in
        some other way, in a callback or a loop of your own.
        """
        if self._run:
            self._run.finish()

    def stats(self) -> Stats:
        """Tells what this rank has sent, and how far behind its packets are.

        Returns:
            The figures of the latest training, or zeros if nothing has been sent.
        """
        return self._run.stats() if self._run else Stats()
