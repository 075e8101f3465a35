"""Whether FBGEMM's kernels run on a GPU. As a program, this prints the fault of the first GPU that has one."""

import sys

import fbgemm_gpu  # noqa: F401  (It registers the operators.)
import torch

from rec_spark.installation import Finding


def gpu_fault(device: torch.device) -> Finding | None:
    """Run one kernel. torch has code for more cards than FBGEMM has, so a GPU that torch can use proves nothing."""
    try:
        torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(4, dtype=torch.int32, device=device)).tolist()
    except RuntimeError as error:
        card = torch.cuda.get_device_properties(device)
        return Finding(
            f"FBGEMM cannot run on the {card.name}, of compute capability {card.major}.{card.minor}: "
            f"{str(error).strip().splitlines()[0]}",
            "use a GPU of capability 8.x to 10.x, such as an A10, A100, H100 or B200, or set train.accelerator to cpu",
        )
    return None


if __name__ == "__main__":
    for index in range(torch.cuda.device_count()):
        if fault := gpu_fault(torch.device("cuda", index)):
            sys.exit(f"{fault.text}\n{fault.remedy}")
