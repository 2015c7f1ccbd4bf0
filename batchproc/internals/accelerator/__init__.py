"""What the C accelerator must know of the SDK's tracers and instruments. docs/accelerator.md describes it."""
