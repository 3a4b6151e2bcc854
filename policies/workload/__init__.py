"""What has been learned about the pods that this cluster gets."""
