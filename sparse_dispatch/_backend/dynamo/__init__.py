"""The backend's use of Dynamo's private APIs."""
