# The classic two-tower recipe, on GroupLens's "Learning from Sets" ratings. Its README has the terms of use.
name: two_tower
workspace: work
data:
  source: https://files.grouplens.org/datasets/learning-from-sets-2019/learning-from-sets-2019.zip
  member: learning-from-sets-2019/item_ratings.csv
label: {column: rating, binarize: mean}
split: {method: random, fractions: [0.7, 0.2, 0.1]}
features:
  categorical: [userId, movieId]
model:
  type: two_tower
  query: [userId]
  candidate: [movieId]
  dim: 128
  layers: [128, 64]
train: {batch_size: 1024}
