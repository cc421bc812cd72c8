_target_: layerzoo.models.DGCNN
k: 20
widths: [64, 64, 128, 256]
embedding: 1024
dropout: 0.5
