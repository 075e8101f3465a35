# Each user's next item, from the order of their earlier ones: a file with userId, movieId and timestamp, and no label.
name: next_item
workspace: work
data: {source: ratings.csv}
split: {method: last_n}
features:
  categorical: [movieId]
  history: {column: movieId, by: userId, length: 200}
model: {type: sasrec}  # or hstu
train: {refit: true}
