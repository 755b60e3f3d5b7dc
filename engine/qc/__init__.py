"""Quality control: whether a slide is fit for a call, and what to do if it is not."""
