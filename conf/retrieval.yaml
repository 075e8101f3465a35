# Top-k recommendations from implicit feedback: a file with userId, movieId and timestamp, and no label.
name: retrieval
workspace: work
data: {source: ratings.csv}
split: {method: last_n}
features:
  categorical: [userId, movieId]
  history: {column: movieId, by: userId}
model: {type: two_tower, loss: softmax, query: [userId, history], candidate: [movieId]}
evaluate: {top: 10, als: true}
