"""Run throwaway copies of the user's model, leaving the model and the process as they were."""
