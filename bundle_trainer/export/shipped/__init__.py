"""The code that an export carries. It runs where `bundle_trainer` is not installed."""
