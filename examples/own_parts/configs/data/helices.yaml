_target_: my_data.load_helices
num_points: 128
size: 600
