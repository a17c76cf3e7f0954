"""SwinPDE with an image tower on each frame."""

import pytest
import torch

from mapvl.modeling import SwinPDEForConditionalGeneration, SwinPDEModel
from tests.helpers import IMAGE_TOWERS, make_frame_tower_values, make_tiny_swinpde_config, perturb_weights


def make_model(image_tower="siglip_vision_model", **values):
    return SwinPDEForConditionalGeneration(make_tiny_swinpde_config(**make_frame_tower_values(image_tower) | values))


@pytest.mark.parametrize("image_tower", IMAGE_TOWERS)
@pytest.mark.parametrize(("image_grid", "tokens_per_frame"), [(None, 10), (1, 2)])
def test_frames_are_encoded_independently_and_survive_saving(image_tower, image_grid, tokens_per_frame, tmp_path):
    model, videos = (
        perturb_weights(make_model(image_tower, image_grid=image_grid)).swinpde,
        torch.randn(2, 6, 3, 24, 24),
    )
    states = model.encode_video(videos)
    assert states.shape[1] == model.config.num_video_tokens == 6 * tokens_per_frame
    frame_states = model.image_tower(videos[1:, 4:5])[0]
    torch.testing.assert_close(states[1].split(tokens_per_frame)[4], frame_states, atol=1e-5, rtol=1e-4)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(SwinPDEModel.from_pretrained(tmp_path)(videos).mean, model(video_states=states).mean)


def test_only_time_embeddings_make_logits_depend_on_frame_order():
    model = perturb_weights(make_model(video_mask="none")).double()
    video, input_ids = torch.randn(1, 6, 3, 24, 24).double(), torch.tensor([[0, 7, 8, 2]])

    def compute_order_effect():
        return (model(input_ids, video).logits - model(input_ids, video.flip(1)).logits).abs().max()

    assert compute_order_effect() > 1e-3
    torch.nn.init.zeros_(model.swinpde.time_embeddings.weight)
    assert compute_order_effect() < 1e-6


def test_model_with_frozen_tower_learns_to_caption_a_clip_and_its_reverse_differently():
    model = make_model(video_mask="none", dropout=0, initializer_range=0.1).train()
    model.freeze(["image_tower"])
    video, captions = torch.randn(1, 6, 3, 24, 24), torch.tensor([[0, 7, 2], [0, 8, 2]])
    videos = torch.cat([video, video.flip(1)])
    states, optimizer = model.swinpde.encode_video(videos), torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        optimizer.zero_grad()
        model(captions, video_states=states, labels=captions).loss.backward()
        optimizer.step()
    assert torch.equal(model.eval().generate(pixel_values_videos=videos), captions)


def test_clip_with_other_frame_count_raises():
    with pytest.raises(ValueError, match="num_frames=6, but the video has 3 frames"):
        make_model(video_mask="none").generate(pixel_values_videos=torch.zeros(1, 3, 3, 24, 24))
