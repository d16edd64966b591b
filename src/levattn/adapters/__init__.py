"""`levattn.attention` under the signatures of other libraries."""
