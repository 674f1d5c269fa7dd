"""What the data needs to know of an encoder: how to prepare an item, and how many tokens it becomes."""

from PIL.Image import Image
from torch import Tensor

from .settings import EncoderSettings


class Preprocessor:
    """Prepares media for one encoder, with transformers' processor for its architecture."""

    def __init__(self, settings: EncoderSettings) -> None:
        import transformers

        self.settings = settings
        side = settings.image_size
        square = {"height": side, "width": side}
        if settings.type == "clip":
            self.processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square)
        else:
            self.processor = transformers.SiglipImageProcessorPil(size=square)

    def count(self, size: int) -> int:
        """Placeholders for one item. Every image gets the same number, whatever its `size`."""
        return self.settings.patches

    def prepare(self, image: Image) -> dict[str, Tensor]:
        """The input tensors for one RGB image."""
        # Left to guess, the processor takes the height of an image 1 or 3 pixels high for its channels.
        batch = self.processor(image, return_tensors="pt", input_data_format="channels_last")
        return {"pixel_values": batch["pixel_values"][0]}
