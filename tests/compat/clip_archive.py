"""ViT-B/32 as OpenAI published CLIP: in a TorchScript archive traced by PyTorch 1.x."""

import torch
import torch.nn.functional as F
from torch import nn

import torchscript
from comparing import randomise_norms


class WideLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class OldAttention(nn.Module):
    """Sequence first. Tracing turns the arithmetic on sizes into ops on 0-d tensors."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.in_proj, self.out_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        length, batch, width = x.size()
        head_size = torch.floor_divide(width, torch.tensor(self.heads))
        packed = torch.matmul(x, self.in_proj.weight.t())
        packed += self.in_proj.bias
        q, k, v = packed.chunk(3, dim=-1)
        q = q * 0.125
        q = q.contiguous().view(length, batch * self.heads, head_size).transpose(0, 1)
        k = k.contiguous().view(-1, batch * self.heads, head_size).transpose(0, 1)
        v = v.contiguous().view(-1, batch * self.heads, head_size).transpose(0, 1)
        weights = F.dropout(torch.bmm(q, k.transpose(1, 2)).softmax(-1), 0.0, False)
        mixed = torch.bmm(weights, v).transpose(0, 1).contiguous().view(length, batch, width)
        return self.out_proj(mixed)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln_1, self.ln_2 = WideLayerNorm(width), WideLayerNorm(width)
        self.attn = OldAttention(width, width // 64)
        self.c_fc, self.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        hidden = self.c_fc(self.ln_2(x))
        return x + self.c_proj(hidden * torch.sigmoid(1.702 * hidden))


class Visual(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 32, stride=32, bias=False)
        self.class_embedding = nn.Parameter(torch.randn(width) * width**-0.5)
        self.positional_embedding = nn.Parameter(torch.randn(50, width) * width**-0.5)
        self.ln_pre, self.ln_post = WideLayerNorm(width), WideLayerNorm(width)
        self.resblocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.proj = nn.Parameter(torch.randn(width, 512) * width**-0.5)

    def forward(self, image):
        x = self.conv1(image)
        x = x.reshape(x.shape[0], x.shape[1], -1).permute(0, 2, 1)
        blank = torch.zeros(x.shape[0], 1, x.shape[-1], dtype=x.dtype, device=x.device)
        x = torch.cat([self.class_embedding.to(x.device, x.dtype) + blank, x], dim=1)
        x = self.ln_pre(x + self.positional_embedding.to(x.device, x.dtype))
        x = self.resblocks(x.permute(1, 0, 2)).permute(1, 0, 2)
        return self.ln_post(x[:, 0, :]) @ self.proj


class Clip(nn.Module):
    def __init__(self, width=768, depth=12):
        super().__init__()
        self.visual = randomise_norms(Visual(width, depth))
        for module in self.visual.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.half()
        self.visual.proj.data = self.visual.proj.data.half()

    def encode_image(self, image):
        return self.visual(image.half())

    def forward(self, image):
        return F.normalize(self.encode_image(image))


def save(model, file):
    """Tracing two methods that both call `visual` gives it, and all under it, a `forward1`."""
    image = torch.randn(1, 3, 224, 224, device=model.visual.proj.device)
    with torch.no_grad():
        methods = {"encode_image": image, "forward": image}
        traced = torchscript.trace_module(model, methods, check_trace=False)
    torchscript.save(traced, file)
