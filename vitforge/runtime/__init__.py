"""Running a bundle: choosing its engine, batching images, and the Classifier."""
