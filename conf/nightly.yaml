# A scheduled job: it reads each night's new files, continues from the served model, and replaces it only if better.
name: nightly
workspace: work
data:
  source: ratings  # a folder, to which files are added
  time: timestamp
  window: 60d
  joins: [{source: movies.csv, key: movieId, static: true}]
label: {column: rating, binarize: 3.5}
split: {method: time, validation: 1d, test: 1d}
features:
  categorical: [userId, movieId]
  multi_hot: [{column: genres, separator: "|"}]
model: {type: two_tower, query: [userId], candidate: [movieId, genres]}
train:
  init_from: champion
mlflow:
  gate: {metric: auroc, min_delta: 0}
