"""Vision towers that are transformers' own modules, which every one of their ranks holds whole."""

from typing import Any, ClassVar

from .vision_transformer import VisionTransformer


class TransformersTower(VisionTransformer):
    """A subclass says how to call the module, and what its processor makes of an image."""

    replicated = True
    keys = frozenset({"image_size", "patch_size", "options"})
    config_options: ClassVar[tuple[str, ...]] = ()
    """The values of transformers' config that our settings have no key for, and keep in `options`."""
    final_norm: ClassVar[str] = "post_layernorm"
    """The attribute of the norm that follows the last block."""
    has_hidden_dropout: ClassVar[bool] = False

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        return super().read(config) | {"options": {key: getattr(config, key) for key in cls.config_options}}

    def check(self) -> None:
        super().check()
        for key in sorted(self.settings.options.keys() - set(self.config_options)):
            raise ValueError(
                f"options.{key} does nothing for type {self.name}, which takes {list(self.config_options)}"
            )
        if self.settings.hidden_dropout and not self.has_hidden_dropout:
            raise ValueError(f"hidden_dropout does nothing for type {self.name}. Remove it")

    @property
    def has_final_norm(self) -> bool:
        return self.settings.used_layers == self.settings.num_layers

    def config(self, **more: Any) -> Any:
        return super().config(attention_dropout=self.settings.attention_dropout, **self.settings.options, **more)

    def build_tower(self) -> Any:
        import torch
        from transformers.initialization import no_init_weights

        with no_init_weights():
            tower = self.build_exported()
        if not self.has_final_norm:
            setattr(tower, self.final_norm, torch.nn.Identity())
        return tower

    def load_processor(self, source: str | None) -> Any:
        import transformers

        return transformers.AutoImageProcessor.from_pretrained(source) if source else self.default_processor()

    def process(self, processor: Any, image: Any) -> Any:
        """Returns the processor's tensors for one image."""
        # Left to guess, the processor takes the height of an image 1 or 3 pixels high for its channels.
        from torchvision.transforms.v2.functional import pil_to_tensor

        return processor(pil_to_tensor(image), return_tensors="pt", input_data_format="channels_first")

    def process_video(self, video_processor: Any, frames: list[Any]) -> Any:
        """Returns the video processor's tensors for frames that have been chosen."""
        import torch
        from torchvision.transforms.v2.functional import pil_to_tensor

        video = torch.stack([pil_to_tensor(frame) for frame in frames])
        return video_processor([video], do_sample_frames=False, input_data_format="channels_first", return_tensors="pt")
