"""Run exported files, here or on a device. Nothing in this package imports torch."""
