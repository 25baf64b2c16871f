"""`TorchCaptioner` and `BackboneCaptioner`, and the torch code that trains and decodes them."""
