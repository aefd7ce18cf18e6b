"""The code of docs/recipes.md, by the titles of its sections."""

import re
import types

from tests.support.runs import ROOT

_SECTIONS = {
    section.partition("\n")[0]: section
    for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")
}


def code_of(title, language="python"):
    blocks = re.findall(rf"```{language}\n(.*?)```", _SECTIONS[title], re.DOTALL)
    assert blocks
    return "\n".join(blocks)


def run(title, with_torch=False, **given):
    """The names that a recipe leaves. `with_torch` takes gpuopt out of it."""
    code = code_of(title)
    if with_torch:
        code = code.replace(
            "from gpuopt.optim import EMA, ",
            "from diffusers import EMAModel as EMA\nfrom gpuopt.optim import ",
        )
        code = code.replace("from gpuopt.optim", "from torch.optim")
        code = re.sub(r"from gpuopt.* import use_gpuopt", "use_gpuopt = lambda x: x", code)
    exec(code, given)
    return types.SimpleNamespace(**given)
