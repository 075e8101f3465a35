# DLRM under ListNet, on graded rows. Each user's rows form one list.
name: listwise_dlrm
workspace: work
data: {source: ratings.csv}
label: {column: rating, group: userId}
features:
  categorical: [userId, movieId]
model: {type: dlrm, loss: listnet}
