"""Every use of the private APIs of Dynamo and Inductor."""
