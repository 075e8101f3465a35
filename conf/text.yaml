# Fine-tunes BERT on a file with the columns `sentence` and `label`.
name: reviews
workspace: work
data: {source: reviews.csv}
label: {column: label}
features: {text: [sentence]}
model: {type: text_classifier, pretrained: google-bert/bert-base-cased}
train: {epochs: 3, monitor: mcc, keep: 2}
tune:
  trials: 3
  space:
    train.learning_rate: [0.00002, 0.00003, 0.00005]
