"""The constants that were fitted by experiment, each with its reason.

All of them enter the cache key, so a changed one never meets measurements made with the old.
"""

# Which cuts are offered.

# A second layer costs a launch and a pass over memory, so a split has to save this much of the
# layer, and the layer has to be this much of the model.
LEAST_SPLIT_SAVING = 0.15
LEAST_SPLIT_SHARE = 0.004
# No published Jetson timing is of a split layer, so a cut that adds a kernel there has to save this
# share of the average kernel's time beyond what the latency model charges for it.
DOUBTED_LAUNCH_SHARE = 0.5
# With fewer, the directions that a layer keeps would be those of the samples alone.
FEWEST_SAMPLES_TO_SPLIT = 16
# Shares of a transformer's depth. Before the first, attention says little about the tokens.
TOKEN_STAGES = (1 / 3, 7 / 12, 5 / 6)

# Each place where branches could merge costs a few estimates of the whole model.
MOST_FORKS = 32

# A detector's loss grows about as this power of how much an image has been shrunk.
BLUR_POWER = 1.5
# By effort: how many times too slow each larger size is that the cuts are asked to make up for.
STRETCHES = {
    "quick": (1.025,),
    "normal": (1.025, 1.06, 1.12, 1.3, 1.7),
    "best": (1.025, 1.06, 1.12, 1.25, 1.5, 2.0, 3.0),
}
# Points of score that a larger size has to promise, uncut, to be worth an analysis and a repair.
LEAST_ROUTE_GAIN = 0.5
# The share of the cuts' damage that minutes of training win back, where it is not the usual one.
HEALING, HEALING_BY_TASK = 0.5, {"classification": 0.25}
# Of a training that starts in floats: the share at its end that goes through the rounding.
INT8_TRAINING_SHARE = 0.3

# What an error in the outputs costs.

# Noise of variance u in a logit loses about this times p(1 - p)·u objects of average precision.
RANKING_LOSS = 0.2
# A box that misses a threshold is a lost object and also a false alarm.
MISS_LOSS = 1.5
# Thresholds crossed for each unit of overlap lost: mAP@.5:.95 spreads them over half the range,
# while only about one object in twenty lies within 0.1 of IoU 0.5.
ALL_THRESHOLDS, ONE_THRESHOLD = 2.0, 0.5
# An edge is already off by about a twentieth of the box, so further noise of variance `v`, in
# shares of the box, costs an IoU of 0.8 about `0.8 · v / (2 · 0.05)`.
EDGE_CURVATURE = 8.0
# A keypoint that is already off has only about this much of its similarity left to lose.
KEYPOINT_CURVATURE = 0.5
# For each pixel's Fisher information, as a share of the box: a boundary moves with the logits.
MASK_CURVATURE = 0.45
# Sizes have this share of the mean added, since the labels of tiny boxes are themselves loose.
SMALLEST_SIZE = 0.02
# mAP is a mean over classes, so an object of a rare one counts for more. Users also watch their
# common classes, so this share of the weight is spread evenly over objects.
RARITY_POWER, EVEN_SHARE = 0.7, 0.5
# A crowded image counts for more than an empty one, but by the root of its objects.
CROWD_POWER = 0.25
# An error as large as a tensor's own spread ruins it, which in a task's terms costs about this.
RUIN = 30.0

# Statistics and damage.

# Positions that hardly matter to the dense model still must not start to fire.
UNIFORM_SHARE = 0.1
# A covariance rests on at least so many positions: in all, and for each channel.
FEWEST_POSITIONS, POSITIONS_PER_CHANNEL = 8192, 12
# Up to this width a full covariance beats its diagonal, however few the positions.
ALWAYS_NARROW = 256
# Added to a covariance's diagonal, so that channels that are all but equal can be inverted in FP32.
COVARIANCE_DAMPING, COMPONENT_JITTER, CROP_DAMPING = 1e-5, 1e-4, 1e-4
# The gradients of one sample point much the same way, however many positions it has.
DIRECTIONS_PER_SAMPLE = 4
# A cropped layer has few inputs, so few samples and positions settle their covariance.
CROP_SAMPLES, CROP_POSITIONS = 24, 1024
# Each costs a pass over the samples, and a power law carries them to the other schedules.
PROBED_SCHEDULES = 3
# The damage of dropping tokens is measured in full. That of the other cuts comes from a gradient,
# which misses what saturated attention and normalisation hide.
UNDERRATED_IN_TRANSFORMERS = 4
# Units go in this many batches, each chosen from a pool so many times its size: one at a time
# would cost a matrix update for each.
ELIMINATION_ROUNDS, POOL_FACTOR = 16, 3

# Repair.

# Against each input's own variance, for each input per sample. Deep in a network the positions of
# one image say much the same, so a fit that trusted their number would learn the images by heart.
RIDGE, LEAST_RIDGE = 30.0, 1e-4
# An input that hardly varied in calibration may yet vary in use, so it is damped as if it did.
QUIET_SHARE = 0.01
# An error that falls this fast with each step is no noise, so it is followed further.
FAST_FALL, MOST_FURTHER_STEPS = 0.7, 10
# Where an activation is nearly flat, a Newton step would overshoot.
LONGEST_STEP = 4.0
# With fewer, a repair can overfit, so it does not see the samples that check it.
FEW_SAMPLES = 64
# An error this small beside the plain cut's is no luck, even on so few samples.
PLAINLY_BETTER, FIRST_CHECKS = 0.5, 2
# What is left of a channel that has lost nearly all of its inputs is mostly noise.
LARGEST_GAIN = 16.0

# The positions and the ridge with which a layer is refitted to read a Relu in place of a SiLU.
RELU_POSITIONS, RELU_RIDGE = 40_000, 0.1
# The points of score that it may cost for each percent of time: half of what a smaller input does.
RELU_DROP_PER_PERCENT = 0.1

# INT8.

# Positions for each of a layer's inputs, and the ridge on their covariance: always, and for each
# input per position. The fit is of a small error, so it needs far less than a repair's.
ROUNDING_POSITIONS, ROUNDING_DAMPING, ROUNDING_RIDGE = 16, 1e-3, 0.1
# A full equalisation would only move the imbalance into the weights that read the channels.
EQUALISING_POWER, LARGEST_EQUALISING_GAIN = 0.5, 100.0
# Layers are tried in floats if INT8 costs this many points, and those that it hurts this many times
# more than the rest for their time, up to this share of them.
FLOAT_LAYERS_FROM_DROP, FLOAT_LAYER_TIMES_WORSE, MOST_FLOAT_SHARE = 1.0, 8.0, 0.15

# Sparse weights.

# The damped covariance also chooses the mask, and a stronger ridge would choose it by magnitude.
SPARSE_RIDGE = 1.0
# The curvature comes from few samples, in which a rare class may not occur at all.
LEAST_IMPORTANCE, TRUSTED_CORRELATION = 0.03, 0.8
# The pull between the free and the sparse weights rises over the search, until the mask settles.
FIRST_PENALTY, LAST_PENALTY = 0.03, 4.0


def values() -> dict[str, object]:
    return {name: value for name, value in globals().items() if name.isupper()}
