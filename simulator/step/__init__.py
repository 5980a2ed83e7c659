"""From the layers' costs to a whole step: the pipeline, each rank's memory, and the prediction."""
