"""What is learned of the rows outside training, by noisy sums alone: their number, their columns, and test metrics."""
