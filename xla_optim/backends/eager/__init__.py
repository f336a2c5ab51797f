"""Programs run op by op with torch's own tensors."""
