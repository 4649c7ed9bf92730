"""What a trained guide predicts, and how well."""
