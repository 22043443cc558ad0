"""The models that read histories. Importing a backbone's class never imports torch."""
