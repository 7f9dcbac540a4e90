"""DRF serializers that several views share."""
