"""What all commands share: settings files, output directories, resuming and blinding."""
