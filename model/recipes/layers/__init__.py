"""Network layers that the recipes share."""
