from phantom_jax.config.options import ModelOptions, Options
from phantom_jax.encoders.spec import get_encoder_spec
from phantom_jax.report.summary import describe_model


def test_model_summary_shows_license_only_for_the_published_weights():
    def describe_weights(pretrained):
        model = ModelOptions(backbone="dinov2_small", pretrained=pretrained, head="probe")
        return describe_model(Options(model=model), "cpu")

    assert "license: Apache-2.0" in describe_weights(get_encoder_spec("dinov2_small").repository)
    assert "license" not in describe_weights("weights.safetensors")
