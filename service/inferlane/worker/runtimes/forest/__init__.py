"""The `fil` backend: XGBoost, LightGBM and Treelite models."""
