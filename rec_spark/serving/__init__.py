"""Inference from a bundle. It needs no Spark, Java, TorchRec or Lightning."""
