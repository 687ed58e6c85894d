"""A plain DataLoader loop that saves a network's class tokens. It is the baseline of `network.py`."""

import sys
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from PIL import Image

BATCH_SIZE = 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageDataset(torch.utils.data.Dataset):
    """Decodes and resizes to uint8, which leaves the conversion to floats to the device."""

    def __init__(self, source, side, decoder):
        self.files = sorted(str(file) for file in Path(source).glob("*/*.jpg"))
        self.size, self.decoder = (side, side), decoder

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        if self.decoder == "torchvision":
            pixels = torchvision.io.decode_image(self.files[index], mode="RGB")
            pixels = torch.nn.functional.interpolate(pixels[None], self.size, mode="bicubic", antialias=True)
            return pixels[0].permute(1, 2, 0)
        with Image.open(self.files[index]) as image:
            image.draft("RGB", self.size)
            return torch.from_numpy(np.array(image.resize(self.size, Image.Resampling.BICUBIC)))


def save_class_tokens(source, output_file, network, side, worker_count, decoder):
    transformers.logging.disable_progress_bar()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    loader = torch.utils.data.DataLoader(
        ImageDataset(source, side, decoder),
        batch_size=BATCH_SIZE,
        num_workers=worker_count,
        pin_memory=device == "cuda",
        multiprocessing_context="fork" if worker_count else None,
    )
    batches = iter(loader)  # Its workers decode while the network loads.
    model = transformers.AutoModel.from_pretrained(network, dtype=dtype).to(device).eval()
    mean, std = 255 * torch.tensor([MEAN, STD], device=device)
    tokens = []
    with torch.inference_mode():
        for pixels in batches:
            inputs = ((pixels.to(device, non_blocking=True) - mean) / std).to(dtype).permute(0, 3, 1, 2)
            tokens.append(model(inputs).last_hidden_state[:, 0].clone())
    np.save(output_file, torch.cat(tokens).float().cpu().numpy())


if __name__ == "__main__":
    source, output_file, network, side, worker_count, decoder = sys.argv[1:]
    save_class_tokens(source, output_file, network, int(side), int(worker_count), decoder)
